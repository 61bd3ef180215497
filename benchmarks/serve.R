# For each name on a line of input, apply that one of `fits` to that one of `sets`. Print its estimate and standard error,
# and the CPU seconds of one fit. The arguments are a script that defines `fits`, and JSON files of data sets.

sets <- unlist(lapply(commandArgs(TRUE)[-1], function(path) {
  lapply(jsonlite::fromJSON(path), function(set) as.data.frame(set$data))
}), recursive = FALSE)
source(commandArgs(TRUE)[1])

input <- file("stdin", "r")
while (length(name <- readLines(input, 1))) {
  # R's clock counts milliseconds, so a short fit is repeated.
  count <- 0
  seconds <- 0
  while (seconds < 0.05) {
    start <- proc.time()
    slope <- fits[[name]](sets[[name]])
    seconds <- seconds + sum((proc.time() - start)[1:2])
    count <- count + 1
  }
  cat(slope, seconds / count, "\n")
  flush(stdout())
}
