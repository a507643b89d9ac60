site_name: gbtrees
site_description: Gradient-boosted trees for raw tables, in Python
strict: true
use_directory_urls: false  # so that site/index.html works without a server
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/site_links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site_docstrings.py]
            docstring_style: null
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - A ten-minute start: start.md
      - Switching from another library: switching.md
  - Guides by task:
      - Fit, validate and save: usage.md
      - Pass your data: data.md
      - Learn from text: text.md
      - Forecast: time.md
      - Choose a loss: losses.md
      - Spend time on accuracy: best.md
      - Resume and monitor a fit: control.md
      - Predict distributions and sets: intervals.md
      - Explain a model: explain.md
      - Update and compress: online.md
      - Serve predictions: serving.md
      - Export to SQL, C or ONNX: export.md
      - Train from disk: disk.md
      - Train on a cluster: cluster.md
      - Train with JAX: jax.md
      - Use the command line: cli.md
  - Reference:
      - Parameters: parameters.md
      - GBTreesClassifier: api_classifier.md
      - GBTreesRegressor: api_regressor.md
      - GBTreesRanker: api_ranker.md
      - GBTreesSurvival: api_survival.md
      - Functions and other classes: api.md
      - The low-level ops: ops.md
      - The model file: format.md
      - Limits: limits.md
      - Glossary: glossary.md
  - Methods and measurements:
      - Methods: methods.md
      - Accuracy: accuracy.md
      - Speed: speed.md
      - Other measurements: measurements.md
      - How training works: kernels.md
      - Architecture: architecture.md
