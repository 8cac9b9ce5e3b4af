; Calls a program's entry on NumPy's arrays, and makes its results. CPython calls it as a builtin.
; It is LLVM IR because an artifact is called where there is no MLIR.
;
; `%call` is the tuple `_Call` of `stagec/runtime/cpu/shortcut.py`, which describes its items. A
; step that gives false has met an argument that does not fit, or has left an exception.

; The header of an object, by Python's stable ABI, and that of an array, by NumPy's.
%object = type { i64, ptr }  ; references, type
%array = type {
  %object,
  ptr,  ; 1 data
  i32,  ; 2 rank
  ptr,  ; 3 shape
  ptr,  ; 4 strides
  ptr,  ; 5 base
  ptr,  ; 6 dtype
  i32   ; 7 flags
}

; Objects that stand for arrays: their class or null, one to copy, and the offsets of their slots.
; The first slot holds the array, and the second must hold None.
%wrapper = type { ptr, ptr, i64, [0 x i64] }  ; class, model, count, offsets

; What the entry takes for each input and output.
%tensor = type { i32, i32, ptr, ptr }  ; dtype, rank, shape, data

; A context for the program's entry, which serves one call at a time.
%standing = type {
  i64,       ; 0 is_taken
  i64,       ; 1 needs_begin
  ptr,       ; 2 entry
  ptr,       ; 3 context
  ptr,       ; 4 tensors
  ptr,       ; 5 the class of arrays
  i64,       ; 6 the number of results
  [0 x i64]  ; 7 the code of each argument's dtype
}

; The arguments that must keep clear of buffers, which are none if the program has no buffer.
%guarded = type { i64, [0 x { i64, i64 }] }  ; count, and the item size and is_buffer of each

; The memory of an argument.
%range = type { i64, i64, i1 }  ; start, end, is_buffer

@PyTuple_Type = external global %object
@_Py_NoneStruct = external global %object
@_Py_TrueStruct = external global %object

declare ptr @PyArray_Empty(i32, ptr, ptr, i32)
declare i32 @PyCallable_Check(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyList_GetItem(ptr, i64)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyType_GenericAlloc(ptr, i64)
declare void @Py_DecRef(ptr)  ; This and the next do nothing for null.
declare void @Py_IncRef(ptr)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare void @qsort(ptr, i64, i64, ptr)

; A tuple of the results for a tuple of arguments. It is None if those do not fit, or if another
; call has the context. The GIL guards the word that says so.
define ptr @stagec_shortcut(ptr %call, ptr %arguments) nounwind {
  %standing = call ptr @words_of(ptr %call, i64 3)
  %was_taken = load i64, ptr %standing
  %is_free = icmp eq i64 %was_taken, 0
  br i1 %is_free, label %take, label %refuse

take:
  store i64 1, ptr %standing
  %results = call ptr @results_for(ptr %call, ptr %standing, ptr %arguments)
  store i64 0, ptr %standing
  %has_none = icmp eq ptr %results, null
  br i1 %has_none, label %refuse, label %done

done:
  ret ptr %results

refuse:
  %error = call ptr @PyErr_Occurred()
  %has_failed = icmp ne ptr %error, null
  %answer = select i1 %has_failed, ptr null, ptr @_Py_NoneStruct
  call void @Py_IncRef(ptr %answer)
  ret ptr %answer
}

; A reference to the tuple of the results, or null.
define internal ptr @results_for(ptr %call, ptr %standing, ptr %arguments) nounwind {
start:
  %dtypes = call ptr @PyTuple_GetItem(ptr %call, i64 0)
  %makers = call ptr @PyTuple_GetItem(ptr %call, i64 1)
  %wrapper = call ptr @words_of(ptr %call, i64 2)
  %fields = load %standing, ptr %standing
  %tensors = extractvalue %standing %fields, 4
  %class = extractvalue %standing %fields, 5
  %result_count = extractvalue %standing %fields, 6
  %input_count = call i64 @PyTuple_Size(ptr %dtypes)
  %count = add i64 %input_count, %result_count
  ; The references that this call owns: to the arrays of the arguments, and then to the results.
  %held = alloca ptr, i64 %count
  %given = call i64 @PyTuple_Size(ptr %arguments)
  %are_as_many = icmp eq i64 %given, %input_count
  br i1 %are_as_many, label %next, label %refuse

next:
  %i = phi i64 [0, %start], [%after, %keep]
  %after = add i64 %i, 1
  %tensor = getelementptr %tensor, ptr %tensors, i64 %i
  %is_input = icmp ult i64 %i, %input_count
  br i1 %is_input, label %input, label %after_inputs

input:
  %argument = call ptr @PyTuple_GetItem(ptr %arguments, i64 %i)
  %array = call ptr @unwrap(ptr %argument, ptr %wrapper)
  %dtype = call ptr @PyTuple_GetItem(ptr %dtypes, i64 %i)
  %listed = getelementptr %standing, ptr %standing, i64 0, i32 7, i64 %i
  %code = load i32, ptr %listed
  %taken = call ptr @take_input(ptr %array, ptr %class, ptr %dtype, i32 %code, ptr %tensor)
  br label %keep

after_inputs:
  %is_first = icmp eq i64 %i, %input_count
  br i1 %is_first, label %guard, label %choose

guard:
  %guarded = call ptr @words_of(ptr %call, i64 7)
  %guarded_count = load i64, ptr %guarded
  %has_buffers = icmp ne i64 %guarded_count, 0
  br i1 %has_buffers, label %buffers, label %lay_out

buffers:
  %may_write = call i1 @may_write(ptr %guarded, ptr %arguments, ptr %held)
  br i1 %may_write, label %lay_out, label %abandon

lay_out:
  %is_laid_out = call i1 @lay_out(ptr %call, ptr %standing)
  br i1 %is_laid_out, label %choose, label %abandon

choose:
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %run, label %result

result:
  %position = sub i64 %i, %input_count
  %maker = call ptr @PyList_GetItem(ptr %makers, i64 %position)
  %is_late = call i1 @is_late(ptr %maker)
  br i1 %is_late, label %put_off, label %make

put_off:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  br label %keep

make:
  %made = call ptr @make_result(ptr %maker, ptr %wrapper, ptr %tensor)
  br label %keep

keep:
  %object = phi ptr [%taken, %input], [@_Py_NoneStruct, %put_off], [%made, %make]
  %place = getelementptr ptr, ptr %held, i64 %i
  store ptr %object, ptr %place
  %is_missing = icmp eq ptr %object, null
  br i1 %is_missing, label %abandon, label %next

run:
  %has_run = call i1 @run(ptr %call, ptr %standing)
  %results = getelementptr ptr, ptr %held, i64 %input_count
  %outputs = getelementptr %tensor, ptr %tensors, i64 %input_count
  %is_whole = call i1 @take_late_results(
      i1 %has_run, ptr %makers, ptr %wrapper, ptr %outputs, ptr %results, i64 %result_count)
  br i1 %is_whole, label %finish, label %abandon

finish:
  %tuple = call ptr @tuple_of(ptr %results, i64 %result_count)
  call void @release(ptr %held, i64 %count)
  ret ptr %tuple

abandon:
  call void @release(ptr %held, i64 %i)
  br label %refuse

refuse:
  ret ptr null
}

; A reference to `object` if it is a contiguous and aligned array of `dtype`, or null. It is then
; described in `tensor`.
define internal ptr @take_input(
    ptr %object, ptr %class, ptr %dtype, i32 %code, ptr %tensor) nounwind {
  %is_missing = icmp eq ptr %object, null
  br i1 %is_missing, label %refuse, label %check_class

check_class:
  %type = call ptr @type_of(ptr %object)
  %is_array = icmp eq ptr %type, %class
  br i1 %is_array, label %check_header, label %refuse

check_header:
  %header = load %array, ptr %object
  %given_dtype = extractvalue %array %header, 6
  %flags = extractvalue %array %header, 7
  %dense_flags = and i32 %flags, u0x101  ; NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
  %is_dense = icmp eq i32 %dense_flags, u0x101
  %has_dtype = icmp eq ptr %given_dtype, %dtype
  %fits = and i1 %has_dtype, %is_dense
  br i1 %fits, label %accept, label %refuse

accept:
  %data = extractvalue %array %header, 1
  %rank = extractvalue %array %header, 2
  %shape = extractvalue %array %header, 3
  %with_dtype = insertvalue %tensor poison, i32 %code, 0
  %with_rank = insertvalue %tensor %with_dtype, i32 %rank, 1
  %with_shape = insertvalue %tensor %with_rank, ptr %shape, 2
  %described = insertvalue %tensor %with_shape, ptr %data, 3
  store %tensor %described, ptr %tensor
  call void @Py_IncRef(ptr %object)  ; Its wrapper may drop it while the kernels run.
  ret ptr %object

refuse:
  ret ptr null
}

; What a wrapper stands for, which may be null, or any other argument itself.
define internal ptr @unwrap(ptr %argument, ptr %wrapper) nounwind {
  %class = load ptr, ptr %wrapper
  %type = call ptr @type_of(ptr %argument)
  %is_wrapped = icmp eq ptr %type, %class
  br i1 %is_wrapped, label %open, label %plain

plain:
  ret ptr %argument

open:
  %array_slot = call ptr @slot(ptr %argument, ptr %wrapper, i64 0)
  %veto_slot = call ptr @slot(ptr %argument, ptr %wrapper, i64 1)
  %array = load ptr, ptr %array_slot
  %veto = load ptr, ptr %veto_slot
  %is_valid = icmp eq ptr %veto, @_Py_NoneStruct
  %answer = select i1 %is_valid, ptr %array, ptr null
  ret ptr %answer
}

; Whether each buffer is a writable array that overlaps no other argument. One that came in a
; wrapper does not count, as writing that takes Python.
define internal i1 @may_write(ptr %guarded, ptr %arguments, ptr %arrays) nounwind {
start:
  %count = load i64, ptr %guarded
  %ranges = alloca %range, i64 %count
  br label %next

next:
  %i = phi i64 [0, %start], [%after, %list]
  %after = add i64 %i, 1
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %compare, label %check

check:
  %entry = getelementptr %guarded, ptr %guarded, i64 0, i32 1, i64 %i
  %facts = load { i64, i64 }, ptr %entry
  %item_size = extractvalue { i64, i64 } %facts, 0
  %word = extractvalue { i64, i64 } %facts, 1
  %is_buffer = icmp ne i64 %word, 0
  %argument = call ptr @PyTuple_GetItem(ptr %arguments, i64 %i)
  %place = getelementptr ptr, ptr %arrays, i64 %i
  %array = load ptr, ptr %place
  %header = load %array, ptr %array
  %flags = extractvalue %array %header, 7
  %flag = and i32 %flags, u0x400  ; NPY_ARRAY_WRITEABLE
  %is_read_only = icmp eq i32 %flag, 0
  %is_wrapped = icmp ne ptr %argument, %array
  %is_unwritable = or i1 %is_read_only, %is_wrapped
  %is_wrong = and i1 %is_buffer, %is_unwritable
  br i1 %is_wrong, label %refuse, label %list

list:
  %data = extractvalue %array %header, 1
  %rank = extractvalue %array %header, 2
  %shape = extractvalue %array %header, 3
  %bytes = call i64 @product(i64 %item_size, ptr %shape, i32 %rank)
  %address = ptrtoint ptr %data to i64
  %end = add i64 %address, %bytes
  %with_start = insertvalue %range poison, i64 %address, 0
  %with_end = insertvalue %range %with_start, i64 %end, 1
  %range = insertvalue %range %with_end, i1 %is_buffer, 2
  %listed = getelementptr %range, ptr %ranges, i64 %i
  store %range %range, ptr %listed
  br label %next

compare:
  %range_end = getelementptr %range, ptr null, i64 1
  %range_size = ptrtoint ptr %range_end to i64
  call void @qsort(ptr %ranges, i64 %count, i64 %range_size, ptr @compare_starts)
  %are_apart = call i1 @are_apart(ptr %ranges, i64 %count)
  ret i1 %are_apart

refuse:
  ret i1 false
}

; Whether no buffer overlaps another of these ranges, which are in the order of their starts.
define internal i1 @are_apart(ptr %ranges, i64 %count) nounwind {
start:
  br label %next

next:  ; It knows how far the earlier ranges reach, and how far the buffers among them do.
  %i = phi i64 [0, %start], [%after, %compare]
  %reach = phi i64 [0, %start], [%new_reach, %compare]
  %buffers_reach = phi i64 [0, %start], [%new_buffers_reach, %compare]
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %compare

compare:
  %place = getelementptr %range, ptr %ranges, i64 %i
  %range = load %range, ptr %place
  %address = extractvalue %range %range, 0
  %end = extractvalue %range %range, 1
  %is_buffer = extractvalue %range %range, 2
  %bound = select i1 %is_buffer, i64 %reach, i64 %buffers_reach
  %is_clear = icmp uge i64 %address, %bound
  %new_reach = call i64 @llvm.umax.i64(i64 %reach, i64 %end)
  %new_buffers_reach = select i1 %is_buffer, i64 %end, i64 %buffers_reach
  %after = add i64 %i, 1
  br i1 %is_clear, label %next, label %done

done:
  ret i1 %is_last
}

define internal i32 @compare_starts(ptr %first, ptr %second) nounwind {
  %first_start = load i64, ptr %first
  %second_start = load i64, ptr %second
  %order = call i32 @llvm.ucmp.i32.i64(i64 %first_start, i64 %second_start)
  ret i32 %order
}

; `first` times the `count` numbers at `factors`.
define internal i64 @product(i64 %first, ptr %factors, i32 %count) nounwind {
start:
  br label %next

next:
  %i = phi i32 [0, %start], [%after, %multiply]
  %product = phi i64 [%first, %start], [%grown, %multiply]
  %is_last = icmp eq i32 %i, %count
  br i1 %is_last, label %done, label %multiply

multiply:
  %place = getelementptr i64, ptr %factors, i32 %i
  %factor = load i64, ptr %place
  %grown = mul i64 %product, %factor
  %after = add i32 %i, 1
  br label %next

done:
  ret i64 %product
}

; Has the entry check the inputs and describe the outputs. Python takes over a layout that is new.
define internal i1 @lay_out(ptr %call, ptr %standing) nounwind {
  %failure = call i64 @enter(ptr %standing, i64 0)
  switch i64 %failure, label %refuse [i64 0, label %done  i64 -2, label %needs_memory]

needs_memory:
  %needs_begin = getelementptr %standing, ptr %standing, i64 0, i32 1
  store i64 1, ptr %needs_begin
  %answer = call ptr @ask(ptr %call, i64 4)
  %is_missing = icmp eq ptr %answer, null
  br i1 %is_missing, label %refuse, label %note

note:
  %is_true = icmp eq ptr %answer, @_Py_TrueStruct
  %word = zext i1 %is_true to i64
  store i64 %word, ptr %needs_begin
  br label %done

done:
  ret i1 true

refuse:
  ret i1 false
}

; A reference to a new result for `tensor`, or null. The tensor gets the address of its data.
define internal ptr @make_result(ptr %maker, ptr %wrapper, ptr %tensor) nounwind {
  %array = call ptr @allocate(ptr %maker, ptr %tensor)
  %has_failed = icmp eq ptr %array, null
  br i1 %has_failed, label %plain, label %describe

describe:
  %source = getelementptr %array, ptr %array, i64 0, i32 1
  %target = getelementptr %tensor, ptr %tensor, i64 0, i32 3
  %data = load ptr, ptr %source
  store ptr %data, ptr %target
  %class = load ptr, ptr %wrapper
  %is_plain = icmp eq ptr %class, null
  br i1 %is_plain, label %plain, label %wrap

plain:
  ret ptr %array

wrap:
  %wrapped = call ptr @wrap(ptr %array, ptr %class, ptr %wrapper)
  call void @Py_DecRef(ptr %array)
  ret ptr %wrapped
}

define internal i1 @is_late(ptr %maker) nounwind {
  %type = call ptr @type_of(ptr %maker)
  %is_tuple = icmp eq ptr %type, @PyTuple_Type
  ret i1 %is_tuple
}

; Puts a copy of each late result in the place of its None, for as long as all has gone well. The
; memory that the entry has handed out is freed in any case.
define internal i1 @take_late_results(
    i1 %has_run, ptr %makers, ptr %wrapper, ptr %outputs, ptr %results, i64 %count) nounwind {
start:
  br label %next

next:
  %i = phi i64 [0, %start], [%after, %check], [%after, %free]
  %is_well = phi i1 [%has_run, %start], [%is_well, %check], [%is_copied, %free]
  %after = add i64 %i, 1
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %check

check:
  %place = getelementptr ptr, ptr %results, i64 %i
  %tensor = getelementptr %tensor, ptr %outputs, i64 %i
  %field = getelementptr %tensor, ptr %tensor, i64 0, i32 3
  %held = load ptr, ptr %place
  %data = load ptr, ptr %field
  %is_late = icmp eq ptr %held, @_Py_NoneStruct
  %has_data = icmp ne ptr %data, null
  %is_ours = and i1 %is_late, %has_data
  br i1 %is_ours, label %take, label %next

take:
  br i1 %is_well, label %make, label %free

make:
  %maker = call ptr @PyList_GetItem(ptr %makers, i64 %i)
  %number = call ptr @PyTuple_GetItem(ptr %maker, i64 2)
  %item_size = call i64 @PyLong_AsLongLong(ptr %number)
  %bound = call ptr @PyTuple_GetItem(ptr %maker, i64 3)
  %fewest_large = call i64 @PyLong_AsLongLong(ptr %bound)
  %fields = load %tensor, ptr %tensor
  %rank = extractvalue %tensor %fields, 1
  %shape = extractvalue %tensor %fields, 2
  %bytes = call i64 @product(i64 %item_size, ptr %shape, i32 %rank)
  %is_empty = icmp eq i64 %bytes, 0
  %is_large = icmp sge i64 %bytes, %fewest_large
  %needs_python = or i1 %is_empty, %is_large
  %way = zext i1 %needs_python to i64
  %chosen = call ptr @PyTuple_GetItem(ptr %maker, i64 %way)
  %result = call ptr @make_result(ptr %chosen, ptr %wrapper, ptr %tensor)
  store ptr %result, ptr %place
  call void @Py_DecRef(ptr %held)
  %is_made = icmp ne ptr %result, null
  br i1 %is_made, label %copy, label %free

copy:
  %target = load ptr, ptr %field
  call ptr @memcpy(ptr %target, ptr %data, i64 %bytes)
  br label %free

free:
  %is_copied = phi i1 [false, %take], [false, %make], [true, %copy]
  %word_before = getelementptr ptr, ptr %data, i64 -1
  %block = load ptr, ptr %word_before
  call void @free(ptr %block)
  br label %next

done:
  ret i1 %is_well
}

; A reference to a new array, or null. `maker` is a function that makes it, or its dtype.
define internal ptr @allocate(ptr %maker, ptr %tensor) nounwind {
  %answer = call i32 @PyCallable_Check(ptr %maker)
  %is_dtype = icmp eq i32 %answer, 0
  br i1 %is_dtype, label %dtype, label %function

dtype:
  %fields = load %tensor, ptr %tensor
  %rank = extractvalue %tensor %fields, 1
  %shape = extractvalue %tensor %fields, 2
  call void @Py_IncRef(ptr %maker)  ; NumPy takes over this reference.
  %empty = call ptr @PyArray_Empty(i32 %rank, ptr %shape, ptr %maker, i32 0)  ; Row-major.
  ret ptr %empty

function:
  %made = call ptr @PyObject_CallNoArgs(ptr %maker)
  ret ptr %made
}

; A reference to a copy of the wrapper's model that holds `array`, or null.
define internal ptr @wrap(ptr %array, ptr %class, ptr %wrapper) nounwind {
start:
  %fields = load %wrapper, ptr %wrapper
  %model = extractvalue %wrapper %fields, 1
  %count = extractvalue %wrapper %fields, 2
  %object = call ptr @PyType_GenericAlloc(ptr %class, i64 0)
  %has_failed = icmp eq ptr %object, null
  br i1 %has_failed, label %done, label %fill

fill:
  %i = phi i64 [0, %start], [%after, %fill]
  %source = call ptr @slot(ptr %model, ptr %wrapper, i64 %i)
  %target = call ptr @slot(ptr %object, ptr %wrapper, i64 %i)
  %usual = load ptr, ptr %source
  %is_first = icmp eq i64 %i, 0
  %value = select i1 %is_first, ptr %array, ptr %usual
  call void @Py_IncRef(ptr %value)
  store ptr %value, ptr %target
  %after = add i64 %i, 1
  %is_full = icmp eq i64 %after, %count
  br i1 %is_full, label %done, label %fill

done:
  ret ptr %object
}

; Runs the program without the GIL. Python finds the pool and the arena if the run needs those, and
; raises its error if it fails.
define internal i1 @run(ptr %call, ptr %standing) nounwind {
start:
  %field = getelementptr %standing, ptr %standing, i64 0, i32 1
  %needs_begin = load i64, ptr %field
  %is_ready = icmp eq i64 %needs_begin, 0
  br i1 %is_ready, label %run, label %begin

begin:
  %answer = call ptr @ask(ptr %call, i64 5)
  %has_borrowed = icmp eq ptr %answer, @_Py_TrueStruct
  %has_begun = icmp ne ptr %answer, null
  br i1 %has_begun, label %run, label %refuse

run:
  %must_return = phi i1 [false, %start], [%has_borrowed, %begin]
  %thread = call ptr @PyEval_SaveThread()
  %failure = call i64 @enter(ptr %standing, i64 1)
  call void @PyEval_RestoreThread(ptr %thread)
  %has_failed = icmp ne i64 %failure, 0
  %needs_end = or i1 %must_return, %has_failed
  br i1 %needs_end, label %end, label %done

end:
  %nothing = call ptr @ask(ptr %call, i64 6)
  %has_ended = icmp ne ptr %nothing, null
  ret i1 %has_ended

done:
  ret i1 true

refuse:
  ret i1 false
}

; Calls the entry, and gives its failure or 0.
define internal i64 @enter(ptr %standing, i64 %run) nounwind {
  %fields = load %standing, ptr %standing
  %entry = extractvalue %standing %fields, 2
  %context = extractvalue %standing %fields, 3
  %tensors = extractvalue %standing %fields, 4
  call void %entry(ptr %context, ptr %tensors, i64 %run)
  %failure = load i64, ptr %context
  ret i64 %failure
}

; Calls the function at a position of `call`. Gives the bool or the None that it returns, or null.
define internal ptr @ask(ptr %call, i64 %position) nounwind {
  %function = call ptr @PyTuple_GetItem(ptr %call, i64 %position)
  %answer = call ptr @PyObject_CallNoArgs(ptr %function)
  call void @Py_DecRef(ptr %answer)
  ret ptr %answer
}

; A reference to a new tuple of these objects, or null.
define internal ptr @tuple_of(ptr %objects, i64 %count) nounwind {
start:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %has_failed = icmp eq ptr %tuple, null
  br i1 %has_failed, label %done, label %next

next:
  %i = phi i64 [0, %start], [%after, %set]
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %set

set:
  %place = getelementptr ptr, ptr %objects, i64 %i
  %object = load ptr, ptr %place
  call void @Py_IncRef(ptr %object)
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %object)
  %after = add i64 %i, 1
  br label %next

done:
  ret ptr %tuple
}

define internal void @release(ptr %objects, i64 %count) nounwind {
start:
  br label %next

next:
  %i = phi i64 [0, %start], [%after, %drop]
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %drop

drop:
  %place = getelementptr ptr, ptr %objects, i64 %i
  %object = load ptr, ptr %place
  call void @Py_DecRef(ptr %object)
  %after = add i64 %i, 1
  br label %next

done:
  ret void
}

define internal ptr @type_of(ptr %object) nounwind {
  %field = getelementptr %object, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %field
  ret ptr %type
}

; The address of a slot of a wrapper, by its number.
define internal ptr @slot(ptr %object, ptr %wrapper, i64 %number) nounwind {
  %entry = getelementptr %wrapper, ptr %wrapper, i64 0, i32 3, i64 %number
  %offset = load i64, ptr %entry
  %slot = getelementptr i8, ptr %object, i64 %offset
  ret ptr %slot
}

; The data of the array at a position of `call`.
define internal ptr @words_of(ptr %call, i64 %position) nounwind {
  %array = call ptr @PyTuple_GetItem(ptr %call, i64 %position)
  %field = getelementptr %array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %field
  ret ptr %data
}
