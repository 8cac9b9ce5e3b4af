"""The compiler's working graph: dtypes, symbolic sizes, types, ops and graphs."""
