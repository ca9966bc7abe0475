# The CUDA build: docker build -t rollflow . && docker run --gpus all rollflow check --device cuda
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates cmake rustup \
    && rustup toolchain install 1.95.0 --profile minimal
WORKDIR /source
COPY . .
# There is no GPU to ask, and no driver to link with, while an image is built.
RUN CUDA_COMPUTE_CAP=80 LIBRARY_PATH=/usr/local/cuda/lib64/stubs \
    cargo +1.95.0 build --release --locked --features nccl && strip target/release/rollflow

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04
COPY --from=build /source/target/release/rollflow /usr/local/bin/
ENV HF_HOME=/cache
VOLUME /cache
WORKDIR /data
ENTRYPOINT ["rollflow"]
