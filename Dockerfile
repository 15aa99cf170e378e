# Targets: jetpack5 (Xavier; the default), jetpack6, gpu (x86) and cpu. See docs/docker.md.
ARG CPU_BASE=debian:12.12-slim
ARG GPU_BASE=nvcr.io/nvidia/tensorrt:25.02-py3
ARG JETPACK6_BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0
ARG JETPACK5_BASE=nvcr.io/nvidia/l4t-jetpack:r35.4.1


FROM ${CPU_BASE} AS cpu-system
COPY deploy/prepare-system.sh /tmp/
RUN sh /tmp/prepare-system.sh && rm -r /tmp/prepare-system.sh /var/lib/apt/lists/*

FROM cpu-system AS cpu-build
COPY . /source
RUN sh /source/deploy/build-image.sh cpu cpu

FROM cpu-system AS cpu
COPY --from=cpu-build /opt/gridsight /opt/gridsight
ENV PATH=/opt/gridsight/bin:$PATH GRIDSIGHT_HOST=0.0.0.0 GRIDSIGHT_PORT=8000 \
    GRIDSIGHT_CACHE_DIR=/var/cache/gridsight GRIDSIGHT_STATE_DIR=/var/lib/gridsight \
    GRIDSIGHT_BACKEND=cpu
USER gridsight
VOLUME /var/cache/gridsight /var/lib/gridsight
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD curl -fsS --noproxy '*' "http://127.0.0.1:$GRIDSIGHT_PORT/readyz" || exit 1
ENTRYPOINT ["gridsight"]
CMD ["serve"]


FROM ${GPU_BASE} AS gpu-system
COPY deploy/prepare-system.sh /tmp/
RUN sh /tmp/prepare-system.sh && rm -r /tmp/prepare-system.sh /var/lib/apt/lists/*

FROM gpu-system AS gpu-build
COPY . /source
RUN sh /source/deploy/build-image.sh cuda gpu sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120

FROM gpu-system AS gpu
COPY --from=gpu-build /opt/gridsight /opt/gridsight
ENV PATH=/opt/gridsight/bin:$PATH GRIDSIGHT_HOST=0.0.0.0 GRIDSIGHT_PORT=8000 \
    GRIDSIGHT_CACHE_DIR=/var/cache/gridsight GRIDSIGHT_STATE_DIR=/var/lib/gridsight \
    GRIDSIGHT_BACKEND=tensorrt NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER gridsight
VOLUME /var/cache/gridsight /var/lib/gridsight
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD curl -fsS --noproxy '*' "http://127.0.0.1:$GRIDSIGHT_PORT/readyz" || exit 1
ENTRYPOINT ["gridsight"]
CMD ["serve"]


FROM ${JETPACK6_BASE} AS jetpack6-system
COPY deploy/prepare-system.sh /tmp/
RUN sh /tmp/prepare-system.sh jetson && rm -r /tmp/prepare-system.sh /var/lib/apt/lists/*

FROM jetpack6-system AS jetpack6-build
COPY . /source
RUN sh /source/deploy/build-image.sh jetson jetpack6 sm_87

FROM jetpack6-system AS jetpack6
COPY --from=jetpack6-build /opt/gridsight /opt/gridsight
ENV PATH=/opt/gridsight/bin:$PATH GRIDSIGHT_HOST=0.0.0.0 GRIDSIGHT_PORT=8000 \
    GRIDSIGHT_CACHE_DIR=/var/cache/gridsight GRIDSIGHT_STATE_DIR=/var/lib/gridsight \
    GRIDSIGHT_BACKEND=tensorrt NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
USER gridsight
VOLUME /var/cache/gridsight /var/lib/gridsight
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD curl -fsS --noproxy '*' "http://127.0.0.1:$GRIDSIGHT_PORT/readyz" || exit 1
ENTRYPOINT ["gridsight"]
CMD ["serve"]


FROM ${JETPACK5_BASE} AS jetpack5-system
COPY deploy/prepare-system.sh /tmp/
RUN sh /tmp/prepare-system.sh jetson && rm -r /tmp/prepare-system.sh /var/lib/apt/lists/*

FROM jetpack5-system AS jetpack5-build
COPY . /source
RUN sh /source/deploy/build-image.sh jetson jetpack5 sm_72 sm_87

FROM jetpack5-system AS jetpack5
COPY --from=jetpack5-build /opt/gridsight /opt/gridsight
ENV PATH=/opt/gridsight/bin:$PATH GRIDSIGHT_HOST=0.0.0.0 GRIDSIGHT_PORT=8000 \
    GRIDSIGHT_CACHE_DIR=/var/cache/gridsight GRIDSIGHT_STATE_DIR=/var/lib/gridsight \
    GRIDSIGHT_BACKEND=tensorrt NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
# Loaded late, these find no room in the static TLS block, and NVIDIA's GStreamer plugins fail.
ENV LD_PRELOAD=libgomp.so.1:libGLdispatch.so.0
USER gridsight
VOLUME /var/cache/gridsight /var/lib/gridsight
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD curl -fsS --noproxy '*' "http://127.0.0.1:$GRIDSIGHT_PORT/readyz" || exit 1
ENTRYPOINT ["gridsight"]
CMD ["serve"]
