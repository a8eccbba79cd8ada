# One image for a site, a coordinator and the service. deploy/compose.yaml runs all three.
FROM python:3.11-slim AS build
RUN python -m venv /opt/muskox
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN /opt/muskox/bin/pip install --no-cache-dir '/source[dicom,federation,privacy,serve]'

FROM python:3.11-slim
COPY --from=build /opt/muskox /opt/muskox
# /work is its home too, so one volume there keeps its keys, downloads and runs.
RUN useradd --uid 1000 --create-home --home-dir /work muskox
ENV PATH=/opt/muskox/bin:$PATH PYTHONUNBUFFERED=1
USER muskox
WORKDIR /work
EXPOSE 8000 9092
ENTRYPOINT ["muskox"]
