# Its Python comes with the headers that Triton's launchers are compiled against.
FROM python:3.11-slim-bookworm

# Triton runs a C compiler, and torch.compile a C++ one, as they are used. Debian drops old versions, so none is pinned.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN useradd --uid 10001 --user-group --create-home --no-log-init kernelgate \
    && install --directory --owner kernelgate --group kernelgate /var/lib/kernelgate

# --build-arg EXTRAS=postgres leaves out torch, Triton and CUDA.
ARG EXTRAS=gpu,postgres
WORKDIR /usr/src/kernelgate
COPY pyproject.toml README.md watchlist.yaml ./
COPY kernelgate kernelgate
RUN python -m venv /opt/kernelgate \
    && /opt/kernelgate/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

# The NVIDIA container runtime reads the last two, and mounts the host's driver and NVML.
ENV PATH=/opt/kernelgate/bin:$PATH \
    KERNELGATE_HOME=/var/lib/kernelgate \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# A watchlist.yaml that is mounted here takes the place of the bundled one.
WORKDIR /etc/kernelgate
USER 10001:10001
VOLUME /var/lib/kernelgate
EXPOSE 8000

# http.client, since urllib would send this to a proxy if one is set.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD ["python", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

CMD ["kernelgate", "serve", "--host", "0.0.0.0", "--port", "8000"]
