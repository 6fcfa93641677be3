# From the repository's root, for linux/amd64 or linux/arm64:
#   docker build -f deploy/Dockerfile --build-arg CUDA=13 -t arena-broker:cuda13 .
#
# No CUDA base image is needed. The bindings and NVRTC are wheels, and the container runtime
# mounts the driver.
ARG PYTHON=3.12

FROM python:${PYTHON}-bookworm AS build
COPY . /src
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src
ARG CUDA=12
# pip only warns of an unknown extra, which would leave an image that cannot use a GPU.
RUN case "$CUDA" in 12 | 13) ;; *) echo "CUDA must be 12 or 13, not '$CUDA'" >&2; exit 1 ;; esac
RUN python -m venv /opt/arena-broker \
    && /opt/arena-broker/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda$CUDA]" \
    "cuda-bindings==$CUDA.*"
RUN install -m 755 /src/deploy/with-broker /opt/arena-broker/bin/ \
    && install -m 644 -D -t /opt/arena-broker/examples /src/examples/cluster/*.py

FROM python:${PYTHON}-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home arena
COPY --from=build /opt/arena-broker /opt/arena-broker
ENV PATH=/opt/arena-broker/bin:$PATH
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["arena-broker"]
