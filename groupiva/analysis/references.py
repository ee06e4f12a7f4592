"""What the methods paragraph cites for the cleaning, the analyses and the statistics."""

NILEARN = (
    "Abraham A et al. (2014). Machine learning for neuroimaging with scikit-learn. Frontiers in "
    "Neuroinformatics 8, 14."
)
CLEANING = (
    "Lindquist MA, Geuter S, Wager TD, Caffo BS (2019). Modular preprocessing pipelines can "
    "reintroduce artifacts into fMRI data. Human Brain Mapping 40, 2358–2376."
)
SPECTRA = "Blackman RB, Tukey JW (1958). The Measurement of Power Spectra. Dover."
FALFF = (
    "Zou QH et al. (2008). An improved approach to detection of amplitude of low-frequency "
    "fluctuation (ALFF) for resting-state fMRI: fractional ALFF. Journal of Neuroscience Methods "
    "172, 137–141."
)
FNC = (
    "Jafri MJ, Pearlson GD, Stevens M, Calhoun VD (2008). A method for functional network "
    "connectivity among spatially independent resting-state components in schizophrenia. "
    "NeuroImage 39, 1666–1681."
)
SHRINKAGE = (
    "Ledoit O, Wolf M (2004). A well-conditioned estimator for large-dimensional covariance "
    "matrices. Journal of Multivariate Analysis 88, 365–411."
)
STATES = (
    "Allen EA et al. (2014). Tracking whole-brain connectivity dynamics in the resting state. "
    "Cerebral Cortex 24, 663–676."
)
PERMUTATION = (
    "Freedman D, Lane D (1983). A nonstochastic interpretation of reported significance levels. "
    "Journal of Business & Economic Statistics 1, 292–298."
)
MAX_T = (
    "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for functional neuroimaging: "
    "a primer with examples. Human Brain Mapping 15, 1–25."
)
