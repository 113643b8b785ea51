# From the top of the checkout: docker build -f deploy/Dockerfile -t haloq .
# The GPU kernels are in the package. The base only adds the HIP runtime: for NVIDIA or a CPU, use
# ubuntu:24.04.
ARG BASE=rocm/dev-ubuntu-24.04:10.1.0-full

FROM ubuntu:24.04 AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY api api
COPY monitoring monitoring
COPY native native
COPY worker worker
RUN python3 -m venv /opt/haloq && /opt/haloq/bin/pip install --no-cache-dir .

FROM ${BASE}
ARG DEBIAN_FRONTEND=noninteractive
# Compose runs as the owner of the user's folders, so any user may keep state.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl python3 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/haloq haloq \
    && install -d -m 1777 /var/lib/haloq
COPY --from=build /opt/haloq /opt/haloq
ENV PATH=/opt/haloq/bin:$PATH HOME=/var/lib/haloq HALOQ_HOME=/var/lib/haloq/data HALOQ_CACHE=/var/lib/haloq/cache
USER 10001
WORKDIR /var/lib/haloq
CMD ["haloq", "--help"]
