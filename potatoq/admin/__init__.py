"""Every operation on a live system, once. Front ends only format what these return."""
