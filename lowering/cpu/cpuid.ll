; What a C library asks an x86-64 CPU before it runs any kernel.

; void stagec_cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
;
; LLVM has no intrinsic for `cpuid`, and llvmlite assembles inline code only for the CPU that it
; runs on. So the instructions are given as bytes, which any machine can export.
define void @stagec_cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked nounwind prologue <{
  [1 x i8], [3 x i8], [2 x i8], [2 x i8], [2 x i8], [3 x i8], [4 x i8], [4 x i8], [4 x i8],
  [1 x i8], [1 x i8]
}> <{
  [1 x i8] c"\53",           ; push rbx
  [3 x i8] c"\49\89\D0",     ; mov r8, rdx
  [2 x i8] c"\89\F8",        ; mov eax, edi
  [2 x i8] c"\89\F1",        ; mov ecx, esi
  [2 x i8] c"\0F\A2",        ; cpuid
  [3 x i8] c"\41\89\00",     ; mov [r8], eax
  [4 x i8] c"\41\89\58\04",  ; mov [r8 + 4], ebx
  [4 x i8] c"\41\89\48\08",  ; mov [r8 + 8], ecx
  [4 x i8] c"\41\89\50\0C",  ; mov [r8 + 12], edx
  [1 x i8] c"\5B",           ; pop rbx
  [1 x i8] c"\C3"            ; ret
}> {
  unreachable
}

; The kinds of registers that the system saves for each thread. It needs the feature OSXSAVE.
define i64 @stagec_saved_registers() nounwind "target-features"="+xsave" {
  %kinds = call i64 @llvm.x86.xgetbv(i32 0)
  ret i64 %kinds
}
