# A tag such as v0.1.0 publishes the image as $REGISTRY/migfit and the chart as oci://$REGISTRY/charts/migfit.
#
# It needs the repository variable REGISTRY, a host and a path in lower case. The secrets REGISTRY_USERNAME and
# REGISTRY_PASSWORD can be left out where the registry takes the workflow's own token.
#
# This workflow has been checked with actionlint, and has not been run.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

defaults:
  run:
    shell: bash

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4

      - name: Check the settings and the chart's versions
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY}"
          version=${GITHUB_REF_NAME#v}
          for field in version appVersion; do
            [ "$(yq ".$field" charts/migfit/Chart.yaml)" = "$version" ] ||
              { echo "The chart's $field is not $version." >&2; exit 1; }
          done
          echo "VERSION=$version" >>"$GITHUB_ENV"

      - name: Build the image
        run: |
          docker build --file deploy/Dockerfile --tag "$REGISTRY/migfit:$VERSION" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
          [ "$(docker run --rm "$REGISTRY/migfit:$VERSION" --version)" = "migfit $VERSION" ] ||
            { echo "The crate's version is not $VERSION." >&2; exit 1; }

      - name: Package the chart, with that image as its default
        run: |
          yq --inplace '.image.repository = strenv(REGISTRY) + "/migfit"' charts/migfit/values.yaml
          helm lint --strict --kube-version 1.34.0 charts/migfit
          helm package charts/migfit

      - name: Push both
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker push "$REGISTRY/migfit:$VERSION"
          helm push "migfit-$VERSION.tgz" "oci://$REGISTRY/charts"
