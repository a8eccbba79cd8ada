# Three sites train a model, and the service then answers with it. See docs/serving.md.
name: muskox

x-image: &image
  image: muskox
  pull_policy: never
  init: true

x-site: &site
  <<: *image
  command: federation join site.invitation --data /photos --out run
  depends_on: {coordinator: {condition: service_started}}

services:
  # It makes the federation once, and gives each site its own invitation and no other.
  setup:
    <<: *image
    build: {context: .., dockerfile: Containerfile}
    user: root
    entrypoint: [sh, -ec]
    command:
      - |
        [ -e federation ] || muskox federation init --address coordinator
        for site in east north west; do
          [ -e /sites/$$site/site.invitation ] || muskox federation invite $$site --out /sites/$$site/site.invitation
        done
        chown -R muskox /work /sites /model
    volumes: [coordinator:/work, model:/model, east:/sites/east, north:/sites/north, west:/sites/west]

  coordinator:
    <<: *image
    entrypoint: [sh, -ec]
    command:
      - |
        muskox federation serve --out run
        muskox export run --out /model/model.onnx
    depends_on: {setup: {condition: service_completed_successfully}}
    volumes: [coordinator:/work, model:/model]

  east:
    <<: *site
    volumes: [east:/work, "${SITES:?a folder with east, north and west in it}/east:/photos:ro"]
  north:
    <<: *site
    volumes: [north:/work, "${SITES}/north:/photos:ro"]
  west:
    <<: *site
    volumes: [west:/work, "${SITES}/west:/photos:ro"]

  service:
    <<: *image
    command: serve /model/model.onnx --host 0.0.0.0
    environment: {MUSKOX_API_KEY: "${MUSKOX_API_KEY:?a long random key}"}
    depends_on: {coordinator: {condition: service_completed_successfully}}
    volumes: [model:/model:ro]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]

volumes: {coordinator: {}, model: {}, east: {}, north: {}, west: {}}
