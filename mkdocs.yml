site_name: endolens
site_description: Polyp segmentation and image restoration for endoscopy, in real time on a CPU
use_directory_urls: false  # the built site also opens from disk

theme:
  name: material
  font: false  # no request to a font server
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette: {primary: teal}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            separate_signature: true
            show_signature_annotations: true

hooks: [scripts/command_reference.py]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-steps.md
      - tutorials/review-and-retrain.md
      - tutorials/own-data.md
  - How-to guides:
      - Analyse and review:
          - how-to/predicting.md
          - how-to/viewer.md
          - how-to/reviewing.md
          - how-to/reviewing.md
          - how-to/live.md
      - Train and evaluate:
          - how-to/training.md
          - how-to/cross-validation.md
          - how-to/evaluating.md
          - how-to/cross-validation.md
          - how-to/plug-in-networks.md
          - how-to/degradation.md
          - how-to/reproducing.md
      - Integrate:
          - how-to/python.md
          - how-to/deploying.md
      - how-to/contributing.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/http-api.md
      - reference/inputs.md
      - reference/output-files.md
      - reference/output-files.md
      - reference/output-directories.md
      - reference/workspace.md
      - reference/http-api.md
      - reference/workspace.md
      - reference/datasets.md
      - reference/recipes.md
      - reference/metrics.md
      - reference/glossary.md
  - Explanation:
      - explanation/model-card.md
      - explanation/results.md
      - explanation/speed.md
      - explanation/smoothing.md
      - explanation/tracking.md
      - explanation/usable-view.md
      - explanation/scene-classifier.md
      - explanation/papers.md
