apiVersion: v2
name: spanguard
description: An OTLP hop that finds the tool spans that AI agents lose
type: application
version: 0.1.0
appVersion: 0.1.0
