# Two images: `app` for the gateway, Flower and the other commands, and `worker`, which adds to vLLM's own.
# For a GPU: --build-arg VLLM_IMAGE=vllm/vllm-openai:v0.26.0
# That image needs NVIDIA driver 580 or later on the host: `make check-driver` checks before you pull it.
ARG VLLM_IMAGE=vllm/vllm-openai-cpu:v0.26.0

FROM python:3.12-slim AS app
RUN --mount=target=/src python3 -m pip install --no-cache-dir "/src[gateway,flower,s3]"
RUN useradd --uid 10001 --create-home stokehold && install -d -o stokehold /data
USER 10001
WORKDIR /data
ENV STOKEHOLD_DATA_DIR=/data
ENTRYPOINT ["stokehold"]

FROM ${VLLM_IMAGE} AS worker
RUN --mount=target=/src python3 -m pip install --no-cache-dir "/src[sentence-transformers,audio]"
# Weights and compiled graphs outlive the container when /weights is a volume.
ENV HF_HOME=/weights/huggingface VLLM_CACHE_ROOT=/weights/vllm \
    TORCHINDUCTOR_CACHE_DIR=/weights/inductor TRITON_CACHE_DIR=/weights/triton \
    FLASHINFER_WORKSPACE_BASE=/weights CUDA_CACHE_PATH=/weights/cuda
ENTRYPOINT ["stokehold"]
