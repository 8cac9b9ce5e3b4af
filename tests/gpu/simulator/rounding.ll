; Conversions that a GPU has as instructions, and for which LLVM calls a library that hosts may lack.

define i16 @sim.float_to_bfloat(float %x) {
  %bits = bitcast float %x to i32
  %kept = lshr i32 %bits, 16
  %odd = and i32 %kept, 1
  %bias = add i32 %odd, 32767
  %sum = add i32 %bits, %bias
  %high = lshr i32 %sum, 16
  %rounded = trunc i32 %high to i16
  %is_nan = fcmp uno float %x, %x
  %chosen = select i1 %is_nan, i16 32767, i16 %rounded
  ret i16 %chosen
}

; Rounds to the neighbour whose last bit is set, after which a second rounding does no harm.
define internal float @round_to_odd(double %x) {
  %nearest = fptrunc double %x to float
  %back = fpext float %nearest to double
  %size = call double @llvm.fabs.f64(double %x)
  %back_size = call double @llvm.fabs.f64(double %back)
  %grew = fcmp ogt double %back_size, %size
  %inexact = fcmp one double %back, %x
  %bits = bitcast float %nearest to i32
  %step = zext i1 %grew to i32
  %truncated = sub i32 %bits, %step
  %sticky = zext i1 %inexact to i32
  %odd = or i32 %truncated, %sticky
  %result = bitcast i32 %odd to float
  ret float %result
}

define i16 @sim.double_to_bfloat(double %x) {
  %single = call float @round_to_odd(double %x)
  %result = call i16 @sim.float_to_bfloat(float %single)
  ret i16 %result
}

define bfloat @__truncsfbf2(float %x) {
  %bits = call i16 @sim.float_to_bfloat(float %x)
  %result = bitcast i16 %bits to bfloat
  ret bfloat %result
}

define half @__truncdfhf2(double %x) {
  %single = call float @round_to_odd(double %x)
  %result = fptrunc float %single to half
  ret half %result
}
