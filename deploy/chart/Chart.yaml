apiVersion: v2
name: tritoncore
description: An inference server that is compatible with Triton
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
