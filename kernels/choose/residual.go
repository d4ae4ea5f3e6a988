package choose

// MaxNormedWidth is the longest row that residual.cu holds in a block's registers.
const MaxNormedWidth = 8192
