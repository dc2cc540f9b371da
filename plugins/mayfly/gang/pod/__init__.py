"""What runs inside the pods. It travels by ConfigMap, so it may use the standard library only."""
