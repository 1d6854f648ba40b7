FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/partywall && /opt/partywall/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/partywall /opt/partywall
RUN useradd --system --create-home --home-dir /var/lib/partywall partywall
USER partywall
# The home folder holds the store and the downloaded models.
VOLUME /var/lib/partywall
ENV PATH=/opt/partywall/bin:$PATH PARTYWALL_DATA=/var/lib/partywall/data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["partywall"]
CMD ["serve", "--host", "0.0.0.0"]
