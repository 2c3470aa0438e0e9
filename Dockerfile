# `depthguard serve` on the CPU. docs/deploying.md says how to run it.
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src

# PyPI's torch brings several GB of CUDA libraries.
RUN pip install --no-cache-dir -c /source/constraints.txt --index-url https://download.pytorch.org/whl/cpu --no-deps torch
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[serve]"

RUN useradd --create-home --uid 10001 depthguard && install -d -m 700 -o depthguard /log
USER 10001
WORKDIR /models

EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=20); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["depthguard", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["guard.safetensors", "--log", "/log"]
