"""Sources > rows > examples > tokens > cache > mix."""
