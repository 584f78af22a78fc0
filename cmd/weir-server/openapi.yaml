openapi: 3.0.3
info:
  title: weir-server
  version: "1"
  description: |
    Applies a weir policy for services in any language. Take a ticket before the work, and settle it afterwards.

    A body is JSON of at most 64 KiB. A field that is unknown or given twice is an error, and one that is
    null is as good as left out. A request that gets 400 has changed nothing.
  license: {name: MIT}
servers:
  - url: http://127.0.0.1:8080
security:
  - {}
  - token: []
  - tokenHeader: []

paths:
  /v1/take:
    post:
      operationId: take
      summary: Charge a request to every limit that it matches, or to none.
      requestBody: {$ref: "#/components/requestBodies/Attributes"}
      responses:
        "200":
          description: The request may go ahead.
          headers:
            RateLimit: {$ref: "#/components/headers/RateLimit"}
            RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
          content:
            application/json:
              schema:
                type: object
                required: [allowed, ticket, renew_after]
                properties:
                  allowed: {type: boolean}
                  ticket: {$ref: "#/components/schemas/Ticket"}
                  renew_after: {$ref: "#/components/schemas/RenewAfter"}
        "429":
          description: The request is denied, and has been charged nothing.
          headers:
            RateLimit: {$ref: "#/components/headers/RateLimit"}
            RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
            Retry-After: {$ref: "#/components/headers/RetryAfter"}
          content:
            application/json:
              schema:
                type: object
                required: [allowed, denied_by]
                properties:
                  allowed: {type: boolean}
                  denied_by: {type: string, description: "The limit's name, even if it is hidden."}
                  retry_after: {type: number, description: Seconds to wait. It is left out if waiting will not help.}
        default: {$ref: "#/components/responses/Error"}

  /v1/settle:
    post:
      operationId: settle
      summary: End a request. This releases its concurrency units, and corrects its costs.
      description: Any replica takes the ticket. A repeat changes nothing, so it is safe to send one after any failure.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [ticket]
              properties:
                ticket: {$ref: "#/components/schemas/Ticket"}
                costs:
                  description: |
                    The whole real cost, by the name of a limit, or of the attribute that limits take their cost
                    from. A limit that is not named keeps its estimate.
                  type: object
                  maxProperties: 64
                  additionalProperties: {type: integer, format: int64, minimum: 0}
                  example: {tokens: 130}
      responses:
        "200":
          description: The request is settled, or will be once Redis is back.
          content:
            application/json:
              schema:
                type: object
                required: [settled]
                properties:
                  settled: {type: boolean, description: False if this is known to be a repeat.}
        default: {$ref: "#/components/responses/Error"}

  /v1/renew:
    post:
      operationId: renew
      summary: Keep a request's concurrency units, and get the ticket to use from now on.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [ticket]
              properties:
                ticket: {$ref: "#/components/schemas/Ticket"}
      responses:
        "200":
          description: The new ticket stands for the same request as the old.
          content:
            application/json:
              schema:
                type: object
                required: [ticket, renew_after]
                properties:
                  ticket: {$ref: "#/components/schemas/Ticket"}
                  renew_after: {$ref: "#/components/schemas/RenewAfter"}
        default: {$ref: "#/components/responses/Error"}

  /v1/usage:
    post:
      operationId: usage
      summary: Report on the rules that a request would be charged to, apart from hidden ones. It needs no cost.
      requestBody: {$ref: "#/components/requestBodies/Attributes"}
      responses:
        "200":
          description: One item for each rule.
          content:
            application/json:
              schema:
                type: object
                required: [limits]
                properties:
                  limits: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        default: {$ref: "#/components/responses/Error"}

  /v1/reset:
    post:
      operationId: reset
      summary: Forget a client's usage and bans.
      security: [{adminToken: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                attributes: {$ref: "#/components/schemas/Attributes"}
                limits: {$ref: "#/components/schemas/Limits"}
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /v1/block:
    post:
      operationId: block
      summary: Deny a client's requests for a time, or lift its block or ban.
      security: [{adminToken: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [duration]
              properties:
                attributes: {$ref: "#/components/schemas/Attributes"}
                limits: {$ref: "#/components/schemas/Limits"}
                duration:
                  description: Seconds, or text such as 90m or 24h. 0 lifts a block; any other only lengthens one.
                  oneOf: [{type: number, minimum: 0}, {type: string}]
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

  /auth:
    get:
      operationId: forwardAuth
      summary: Say whether a gateway may pass a client's request.
      description: |
        The X-Forwarded headers are believed only from the policy's trusted_proxies. Concurrency rules do not apply.
        Envoy asks at /auth followed by the client's path, with the client's method and Host.
      parameters:
        - {in: header, name: X-Forwarded-For, schema: {type: string}}
        - {in: header, name: X-Forwarded-Method, schema: {type: string}}
        - {in: header, name: X-Forwarded-Host, schema: {type: string}}
        - {in: header, name: X-Forwarded-Uri, schema: {type: string}}
        - in: header
          name: Weir-Gateway
          description: Makes every refusal a 403 with no body, and its real status in the header Weir-Status.
          schema: {type: string, enum: [nginx]}
      responses:
        "200":
          description: The request may pass.
          headers:
            RateLimit: {$ref: "#/components/headers/RateLimit"}
            RateLimit-Policy: {$ref: "#/components/headers/RateLimitPolicy"}
        "429":
          description: The request is denied. The answer is fit to send to the client.
          headers:
            Retry-After: {$ref: "#/components/headers/RetryAfter"}
          content:
            application/problem+json:
              schema: {type: object}
        default:
          description: The request does not suit the policy (400), or the gateway lacks the token (401).

  /json:
    post:
      operationId: shouldRateLimit
      summary: Envoy's ShouldRateLimit, with the messages of envoy.service.ratelimit.v3 in protobuf's JSON form.
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object}
            example: {domain: edge, descriptors: [{entries: [{key: remote_address, value: 192.0.2.1}]}]}
      responses:
        "200": {$ref: "#/components/responses/RateLimitResponse"}
        "429": {$ref: "#/components/responses/RateLimitResponse"}
        default: {$ref: "#/components/responses/Error"}

  /healthcheck:
    get:
      operationId: health
      summary: Say that the server can decide, which it can without Redis too.
      security: []
      responses:
        "200": {description: OK}

  /metrics:
    get:
      operationId: metrics
      summary: Give the figures, for Prometheus.
      security: []
      responses:
        "200": {description: The metrics.}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: That of --token-file.}
    tokenHeader: {type: apiKey, in: header, name: Weir-Token, description: "The same, where Authorization is the client's own."}
    adminToken: {type: http, scheme: bearer, description: That of --admin-token-file.}

  headers:
    RateLimit: {schema: {type: string}, description: "What is left, as in the IETF's draft. --headers chooses another style."}
    RateLimitPolicy: {schema: {type: string}, description: The rules that apply.}
    RetryAfter: {schema: {type: integer}, description: Whole seconds to wait. It is left out if waiting will not help.}

  requestBodies:
    Attributes:
      required: true
      content:
        application/json:
          schema:
            type: object
            properties:
              attributes: {$ref: "#/components/schemas/Attributes"}

  responses:
    Done:
      description: It is done, or will be once Redis is back.
      content:
        application/json:
          schema: {type: object}
    RateLimitResponse:
      description: The overall code is OK (200) or OVER_LIMIT (429).
      content:
        application/json:
          schema: {type: object}
    Error:
      description: |
        400: bad input, or a ticket that is not genuine or has expired. 401: no valid token. 403: sent by a web page.
        404: the route is off. 405: not a POST. 409: renewing a ticket that is settled. 503: try again later.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error: {type: string, description: "What is wrong, and the remedy."}

  schemas:
    Attributes:
      description: What the policy knows of a request. Nothing is taken from the connection, not even ip. A number counts as its text.
      type: object
      maxProperties: 64
      additionalProperties: {type: string, maxLength: 4096}
      example: {tenant: acme, plan: pro, tokens: "900"}
    Limits:
      description: The limits to change. By default, those that the attributes match and in which a client has its own budget.
      type: array
      maxItems: 64
      items: {type: string}
    Ticket:
      description: Sealed, and valid for 15 minutes.
      type: string
    RenewAfter:
      description: If the request is still under way after this many seconds, renew its ticket.
      type: number
    Usage:
      type: object
      required: [name, rule, limit, used, remaining, reset_after]
      properties:
        name: {type: string, description: The limit's name.}
        rule: {type: string, description: "The rule's text, with the numbers of the plan and any override."}
        limit: {type: integer, format: int64, nullable: true, description: Null if the rule is unlimited.}
        used: {type: integer, format: int64, description: It may be more than the limit.}
        remaining: {type: integer, format: int64, nullable: true}
        reset_after: {type: number, description: Seconds until the rule is wholly unused.}
        blocked: {type: boolean, description: The client is banned or blocked.}
        fallback: {type: boolean, description: "Redis did not answer, so the figures are this replica's own."}
