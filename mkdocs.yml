site_name: glassfold
site_description: Neural networks that you can justify
use_directory_urls: false
exclude_docs: "*.py"
theme: { name: readthedocs, highlightjs: false }
validation: { omitted_files: warn, anchors: warn }
nav:
  - index.md
  - Tutorials:
      - tutorials/credit.md
      - tutorials/many-series.md
      - tutorials/pytorch.md
      - tutorials/network.md
  - How-to guides:
      - how-to/tables.md
      - how-to/forecasts.md
      - how-to/images-and-text.md
      - how-to/import.md
      - how-to/trees.md
      - how-to/language-models.md
      - how-to/explain.md
      - how-to/prove.md
      - how-to/policy.md
      - how-to/review.md
      - how-to/audit.md
      - how-to/share.md
      - how-to/serve.md
      - how-to/production.md
      - how-to/scale.md
      - how-to/sklearn.md
      - how-to/build-networks.md
      - how-to/recursion-schemes.md
      - how-to/decode.md
      - how-to/train-networks.md
      - how-to/explain-networks.md
      - how-to/verify-networks.md
  - Reference:
      - reference/api.md
      - reference/files.md
      - reference/training.md
      - reference/tables.md
      - reference/shapes.md
      - reference/forecasts.md
      - reference/images-and-text.md
      - reference/explanations.md
      - reference/proofs.md
      - reference/certificates.md
      - reference/claims.md
      - reference/reports.md
      - reference/service.md
      - reference/importing.md
      - reference/forests.md
      - reference/language-models.md
      - reference/model-file.md
      - reference/onnx.md
      - reference/exports.md
      - reference/vnnlib.md
      - reference/onnx-certificates.md
  - Explanation:
      - explanation/table-networks.md
      - explanation/forecast-networks.md
      - explanation/attribution.md
      - explanation/verifier.md
      - explanation/soundness.md
      - explanation/checker.md
      - explanation/privacy.md
      - explanation/calculus.md
  - More: [glossary.md, benchmarks.md, architecture.md]
