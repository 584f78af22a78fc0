# Three pieces of an Envoy configuration that call weir-server's rate limit service, with the
# descriptors of ../envoy/edge.yaml. When weir is down or slower than timeout, by default 20 ms,
# Envoy lets the request pass, unless you set failure_mode_deny.
#
# This has been checked against Envoy's API, but has not been run in Envoy.
# Put the token of --token-file in place of TOKEN.

# In the HTTP connection manager, before the router:
use_remote_address: true
normalize_path: true
merge_slashes: true
http_filters:
  - name: envoy.filters.http.ratelimit
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
      domain: edge
      timeout: 0.25s
      enable_x_ratelimit_headers: DRAFT_VERSION_03
      rate_limit_service:
        transport_api_version: V3
        grpc_service:
          envoy_grpc: {cluster_name: weir}
          initial_metadata: [{key: weir-token, value: TOKEN}]
---
# In each virtual host:
rate_limits:
  - actions: [{remote_address: {}}]
  - actions:
      - header_value_match:  # one value, so that a query earns no new budget
          descriptor_key: path
          descriptor_value: /login
          headers: [{name: ":path", string_match: {prefix: /login}}]
      - remote_address: {}
---
# In static_resources:
clusters:
  - name: weir
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {}}
    load_assignment:
      cluster_name: weir
      endpoints:
        - lb_endpoints:
            - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
