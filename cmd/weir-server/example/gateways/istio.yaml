# This has Istio's ingress gateway call weir-server's rate limit service. Run weir with --grpc :8081,
# behind a Service named weir whose port is named grpc. The gateway must see clients' addresses,
# through externalTrafficPolicy: Local or numTrustedProxies.
#
# This has been checked against Envoy's API, but has not been run in Istio.
# Put the token of --token-file in place of TOKEN.

apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {name: weir, namespace: istio-system}
spec:
  workloadSelector:
    labels: {istio: ingressgateway}
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.router}
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: edge
            timeout: 0.25s
            enable_x_ratelimit_headers: DRAFT_VERSION_03
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||weir.default.svc.cluster.local
                  authority: weir.default.svc.cluster.local
                initial_metadata: [{key: weir-token, value: TOKEN}]
    - applyTo: VIRTUAL_HOST
      match: {context: GATEWAY}
      patch:
        operation: MERGE
        value:
          rate_limits:  # as in envoy-ratelimit.yaml
            - actions: [{remote_address: {}}]
