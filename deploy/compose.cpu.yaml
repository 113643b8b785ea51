# Laid over compose.yaml for a machine without a GPU. `./configure --cpu` selects it.
x-cpu: &cpu
  build:
    args: {BASE: "ubuntu:24.04"}

services:
  worker:
    <<: *cpu
    environment: {HALOQ_BACKEND: cpu}
    devices: !reset []
    group_add: !reset []
  server: *cpu
  scheduler: *cpu
