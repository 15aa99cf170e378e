apiVersion: v2
name: gridsight
description: DetectNet_v2 detection for photos and cameras, on NVIDIA Jetson and x86 GPUs
version: 0.1.0
