- id: whyhang
  name: whyhang check
  description: Finds hangs in PyTorch distributed code
  entry: whyhang check
  language: python
  types_or: [python, jupyter]
  require_serial: true
