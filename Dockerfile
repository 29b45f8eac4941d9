FROM python:3.11-slim

# Numba's threads, which the CPU kernels are tuned for, need OpenMP. Triton needs a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 && rm -r /var/lib/apt/lists
RUN useradd --uid 10001 --create-home slackwater && install -d -o slackwater -g slackwater /data

# The libraries come first, so that a change to the source does not download torch again.
COPY pyproject.toml constraints.txt /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > /src/requirements.txt \
    && pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt
COPY . /src
RUN pip install --no-cache-dir --no-deps /src && rm -r /src

USER 10001
ENV SLACKWATER_DATA_DIR=/data HF_HOME=/data/models NUMBA_CACHE_DIR=/data/kernels SLACKWATER_HOST=0.0.0.0
VOLUME /data
EXPOSE 8480
ENTRYPOINT ["slackwater"]
CMD ["serve"]
