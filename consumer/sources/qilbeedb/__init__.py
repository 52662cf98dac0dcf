"""QilbeeDB's verified memory feed."""
