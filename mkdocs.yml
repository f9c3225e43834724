site_name: glassfold
site_description: Neural networks that you can justify
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/first_page.py]
theme: { name: readthedocs, highlightjs: false }
validation: { omitted_files: warn, anchors: warn }
nav:
  - index.md
  - Guides: [guides/credit.md, guides/pytorch.md, guides/many-series.md]
  - Models:
      [commands.md, files.md, tables.md, table-networks.md, predictions.md, forecasts.md, images.md,
       text.md, translation.md, scaling.md]
  - Justifying them:
      [reviewing.md, explaining.md, guarantees.md, proved-explanations.md, verifying.md, soundness.md,
       competition.md, privacy.md]
  - Other people's models: [importing.md, pretrained.md, onnx.md, sklearn.md]
  - Networks: [networks.md, schemes.md, decoding.md, training.md, attribution.md, calculus.md]
  - Reference: [reference.md, model-file.md, benchmarks.md, architecture.md]
