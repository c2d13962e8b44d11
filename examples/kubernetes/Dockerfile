# From the checkout's root:
#   docker build --file examples/kubernetes/Dockerfile --tag registry.example.com/sunformer .
# This has the CPU's kernels, and XLA and cuDNN on a GPU. For our CUDA kernels too, build the wheel
# in an image that has nvcc.
FROM python:3.13 AS build
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.13-slim
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda]" "jax[k8s]"
# No shell in between, which would keep SIGTERM from the trainer.
ENTRYPOINT ["sunformer"]
