"""The HTML report: findings, advice and figures for a result."""
