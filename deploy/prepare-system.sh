#!/bin/sh
# Gives Debian or Ubuntu the packages that gridsight uses and its user. Run it as root; `jetson` adds GStreamer.
set -eu

packages='ca-certificates curl fontconfig fonts-dejavu-core fonts-noto-cjk fonts-noto-core libfribidi0
  python3 python3-venv'
case ${1:-} in
  '') ;;
  jetson)
    packages="$packages python3-gi gir1.2-gstreamer-1.0 gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-base
      gstreamer1.0-plugins-good gstreamer1.0-plugins-bad libglvnd0 libgomp1" ;;
  *) echo "usage: $0 [jetson]" >&2; exit 2 ;;
esac

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --no-upgrade $packages

# The Helm chart names this number, and so do files on volumes.
id gridsight >/dev/null 2>&1 || {
  groupadd --gid 10001 gridsight
  useradd --uid 10001 --gid gridsight --groups video --home-dir /var/cache/gridsight --shell /usr/sbin/nologin gridsight
}
install -d -o gridsight -g gridsight -m 0700 /var/cache/gridsight /var/lib/gridsight
