# The peers of dependence.py, for serve.R. Each gives the last parameter and its standard error.

last <- function(table) table[nrow(table), 1:2]
two_effects <- function(rows) {
  # lme4 at its fastest, without its check of the derivatives.
  last(coef(summary(lme4::lmer(y ~ x + (x | group), rows, control = lme4::lmerControl(calc.derivs = FALSE)))))
}
fits <- list(
  sleepstudy = two_effects,
  simulated = two_effects,
  cbpp = function(rows) last(coef(summary(lme4::glmer(cbind(y, trials - y) ~ x + (1 | group), rows, binomial)))),
  theophylline = function(rows) {
    last(summary(nlme::nlme(y ~ SSfol(dose, x, ke, ka, cl), rows, ke + ka + cl ~ 1, nlme::pdDiag(ka + cl ~ 1), ~group,
                            start = c(-2.5, 0.5, -3), method = "REML"))$tTable)
  },
  lake_huron = function(rows) last(summary(nlme::gls(y ~ x, rows, nlme::corARMA(form = ~position, p = 2)))$tTable)
)
