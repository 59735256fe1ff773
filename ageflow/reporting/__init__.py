"""HTML reports and plots of evaluation runs."""
