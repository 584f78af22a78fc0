# An Envoy filter that applies weir-server's policy. It needs an HTTP/1.1 cluster named weir, on
# port 8080, and answers 403 while weir is down. List in allowed_headers any headers that the
# policy reads.
#
# This has been checked against Envoy's API, but has not been run in Envoy.
# Put the token of --token-file in place of TOKEN.

http_filters:
  - name: envoy.filters.http.ext_authz
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
      transport_api_version: V3
      allowed_headers: {patterns: [{exact: user-agent}]}
      http_service:
        server_uri: {uri: "http://127.0.0.1:8080", cluster: weir, timeout: 0.25s}
        path_prefix: /auth
        authorization_request:
          headers_to_add:
            - {key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}
            - {key: weir-token, value: TOKEN}
        authorization_response:
          allowed_client_headers_on_success: {patterns: [{prefix: ratelimit}]}
