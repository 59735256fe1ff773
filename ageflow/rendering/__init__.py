"""Face images: age progression, averages, transforms and model visualizations."""
