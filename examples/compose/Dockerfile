FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY cpmon /source/cpmon
COPY plugins /source/plugins
RUN pip install --no-cache-dir /source \
    && useradd --create-home cpmon \
    && install -d -o cpmon /state /exported
USER cpmon
# The demo compiles the engine, so that a container need not.
ENV NUMBA_CACHE_DIR=/home/cpmon/compiled
RUN cpmon demo --json > /dev/null
ENTRYPOINT ["cpmon"]
