"""The Open Inference Protocol over HTTP, and our client for an endpoint that speaks it."""
