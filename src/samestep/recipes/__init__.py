"""Complete training programs. They use the public interface only, so they can be copied."""
