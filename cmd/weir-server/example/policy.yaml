# The counts are saved in the user's state directory. To choose another, or to share them
# between replicas, add one of:
#   store: {dir: /var/lib/weir}
#   store: {redis: "redis://127.0.0.1:6379", nodes: 3}
trusted_proxies: [127.0.0.1, "::1"]
limits:
  - name: anonymous
    match: {tenant: ""}
    key: [ip]
    rules: [10/s burst 20]
  - name: requests
    match: {tenant: "*"}
    key: [tenant]
    rules: [60/min, 5/1m concurrent]
    plans: {pro: [600/min, 50/1m concurrent]}
  - name: tokens
    match: {tenant: "*"}
    key: [tenant]
    cost: tokens
    rules: [100000/min, 5000000/month]
    plans: {pro: [unlimited/month]}
