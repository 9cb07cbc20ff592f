# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t hlod:cpu .    an API, or a worker with no GPU
#   docker build -f deploy/Dockerfile --target gpu -t hlod:gpu .    a GPU worker
# CUDA's libraries come as wheels, and the container runtime lends the driver, so no CUDA base image is needed.

FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/hlod/constraints.txt HLOD_DATA=/data
COPY constraints.txt /opt/hlod/
RUN useradd --uid 10001 --create-home hlod && install --directory --owner hlod /data
VOLUME /data
ENTRYPOINT ["hlod"]

FROM base AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN --mount=target=/source pip install "/source[cuda,stablehlo]"
USER 10001
CMD ["worker", "--device", "cuda:0"]

FROM base AS cpu
RUN --mount=target=/source pip install "/source[stablehlo]"
USER 10001
EXPOSE 8470
CMD ["serve", "--host", "0.0.0.0"]
