domain: edge
descriptors:
  - key: remote_address
    rate_limit: {unit: minute, requests_per_unit: 100}
  - key: path
    value: /login*
    descriptors:
      - key: remote_address
        rule: 5/10m sliding
