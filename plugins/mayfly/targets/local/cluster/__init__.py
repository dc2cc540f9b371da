"""An upstream Kubernetes in user, network, mount and PID namespaces of its own: no root, no Docker, no trace."""
