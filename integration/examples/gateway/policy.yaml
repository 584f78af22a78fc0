# For several gateways: {redis: "redis://127.0.0.1:6379", nodes: 3}
store: {dir: state}

limits:
  - name: requests
    key: [tenant]
    rules: [20/min, 2/1m concurrent]
    plans:
      pro: [600/min, 50/1m concurrent]
      suspended: [0/min]

  - name: tokens
    key: [tenant]
    cost: tokens
    rules: [10000/min, 100000/month]
    plans:
      pro: [200000/min, 50000000/month]
      enterprise: [1000000/min, unlimited/month]
    overrides:
      - {key: [acme], rules: [900000000/month]}

  # The model's own limit, of which no tenant can crowd the others out.
  - name: upstream
    share: [tenant]
    cost: tokens
    rules: [2000000/min]
    weights: {pro: 4, enterprise: 10}
    hidden: true
