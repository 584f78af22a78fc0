# A log has no window whose edge a test could cross.
trusted_proxies: [127.0.0.1]
attribute_headers: {tenant: X-Tenant}
limits:
  - name: login
    match: {host: shop.test, method: POST, path: /login}
    key: [tenant]  # for which the client's address stands in
    rules: [2/day log]
  - name: pages
    match: {path: /pages/*}
    key: [ip]
    rules: [3/day log]
  - name: reports
    match: {path: /pages/report}
    key: [ip]
    rules: [2/day log]
  - name: uploads
    match: {path: /upload}
    key: [ip]
    cost: header:X-Size
    rules: [10/day log]
  - name: load
    match: {path: /load}
    key: [ip]
    rules: [300/day log]
