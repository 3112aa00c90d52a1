# Fails when a finding changes, and publishes the report.
# Below, set MECHTEST_URL to where mechtest is installed from: git+https://...@COMMIT, or a wheel. It stands in this file
# because a pull request from a fork gets no repository variables.
# For gated models, set the secret HF_TOKEN. Weights are then never cached, since any pull request can read a cache,
# and a fork's pull request, which gets no secrets, finds those models unavailable.
# To publish, set the source of GitHub Pages to "GitHub Actions".
name: claims

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  MECHTEST_URL: ""

jobs:
  claims:
    runs-on: ubuntu-latest
    outputs:
      artifact: pages-${{ github.run_attempt }}
    env:
      HAS_TOKEN: ${{ secrets.HF_TOKEN != '' }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/cache@v6
        if: env.HAS_TOKEN != 'true'
        with:
          path: ~/.cache/huggingface/hub
          key: public-weights-${{ hashFiles('findings.json') }}
          restore-keys: public-weights-
      - name: Install
        env:
          FROM_VARIABLE: ${{ vars.MECHTEST_URL }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "${MECHTEST_URL:-${FROM_VARIABLE:?Set MECHTEST_URL in this workflow, since a fork gets no variables}}"
      - name: Judge the claims
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: pytest --mech-strict --mech-report runs/explored
      - name: Judge the sealed claims on their fresh prompts
        if: ${{ !cancelled() }}
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        # pytest exits with 5 if no claim is sealed.
        run: pytest --mech-strict --mech-report runs/confirmed --mech-confirm -m mech_sealed || [ $? -eq 5 ]
      - name: Join both stages
        if: ${{ !cancelled() && hashFiles('runs/*/results.json') != '' }}
        run: mechtest report runs/* -o report
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v5
        if: ${{ !cancelled() && hashFiles('report/index.html') != '' }}
        with:
          path: report
          # A rerun may not upload a second artifact under the first one's name.
          name: pages-${{ github.run_attempt }}

  gate:
    # To gate a pull request's checkpoint against the released one, name both below, by hub names or folders.
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    env:
      RELEASED: ""
      CANDIDATE: ""
    steps:
      - uses: actions/checkout@v7
        if: env.RELEASED != ''
        with:
          lfs: true
      - uses: actions/setup-python@v7
        if: env.RELEASED != ''
        with:
          python-version: "3.11"
      - name: Install
        if: env.RELEASED != ''
        env:
          FROM_VARIABLE: ${{ vars.MECHTEST_URL }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install peft "${MECHTEST_URL:-${FROM_VARIABLE:?Set MECHTEST_URL in this workflow}}"
      - name: Gate the candidate against the released model
        if: env.RELEASED != ''
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: pytest --mech-strict --mech-baseline="$RELEASED" --mech-models="$CANDIDATE" --mech-report gate
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('gate/summary.md') != '' }}
        run: cat gate/summary.md >> "$GITHUB_STEP_SUMMARY"

  publish:
    if: github.event_name == 'push'
    needs: claims
    runs-on: ubuntu-latest
    concurrency:
      group: pages
      cancel-in-progress: false
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
        with:
          artifact_name: ${{ needs.claims.outputs.artifact }}
