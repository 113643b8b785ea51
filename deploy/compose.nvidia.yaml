# Laid over compose.yaml for an NVIDIA GPU. `./configure --nvidia` selects it.
# The NVIDIA Container Toolkit lends the host's driver to the container, so the image needs no CUDA.
x-plain: &plain
  build:
    args: {BASE: "ubuntu:24.04"}

services:
  worker:
    <<: *plain
    environment: {HALOQ_BACKEND: cuda}
    devices: !reset []
    group_add: !reset []
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}
  server: *plain
  scheduler: *plain
