# From the repository's root:  docker build -f deploy/Dockerfile -t distgpu .
# CUDA's libraries and Triton's assembler come as wheels, and the driver from the host.
FROM python:3.12-slim-bookworm

# cuda12 in place of cuda13 suits a driver older than 580.
ARG EXTRAS=cuda13,hdf5,s3
COPY pyproject.toml README.md /src/
COPY distgpu /src/distgpu
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

# Compiled kernels are kept under HOME, which must be writable whichever user is chosen.
# Some Kubernetes services mount the driver at /usr/local/nvidia.
ENV HOME=/tmp \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --uid 1000 --no-create-home --home-dir /tmp distgpu
USER 1000
WORKDIR /data

# A worker for each GPU, for the scheduler at DASK_SCHEDULER_ADDRESS. It needs a certificate.
CMD ["dask", "cuda", "worker", "--protocol", "tls", "--dashboard-address", "127.0.0.1:0"]
