"""A chat page that shows the canvas as it is denoised. Plain files, with no build step."""
