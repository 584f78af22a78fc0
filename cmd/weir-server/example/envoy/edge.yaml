domain: edge
descriptors:
  - key: remote_address
    rate_limit: {unit: minute, requests_per_unit: 100}
  - key: path
    value: /login*
    share_threshold: true
    descriptors:
      - key: remote_address
        rule: 5/10m sliding
