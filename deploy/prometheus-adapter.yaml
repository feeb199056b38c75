# Values for the prometheus-adapter chart. They give the autoscaler its metric: each pod's pending
# plus unfinished requests. Pending alone reads 0 for a model that starts every request at once.
rules:
  custom:
    - seriesQuery: tritoncore_unfinished_requests{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: "^.*$", as: tritoncore_open_requests}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (
        avg_over_time(nv_inference_pending_request_count{<<.LabelMatchers>>}[1m])
        + avg_over_time(tritoncore_unfinished_requests{<<.LabelMatchers>>}[1m]))
